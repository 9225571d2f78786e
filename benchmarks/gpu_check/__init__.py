"""Checks the package on one GPU, and measures it beside the stock Trainer, in eight minutes.

It needs no network, model, corpus or installation. Run it at the top of the repository.
"""
