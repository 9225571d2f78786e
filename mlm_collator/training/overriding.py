"""Trainer's public methods take much from attributes, and not as arguments."""

from ..private import overriding as overriding
