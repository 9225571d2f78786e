"""When two texts are copies of each other, as a tokenizer might see them."""

from __future__ import annotations

import re
import unicodedata

from xxhash import xxh3_64_intdigest

# Characters. At 16 for each token, no model of 512 positions reads further.
LONGEST_READ = 8192
_UNSEEN = re.compile("[\\s\u0300-\u036f\u00ad\u200b-\u200f\ufeff]+")  # spaces, accents, invisibles


def copy_key(text: str) -> int:
    """The same whatever the text's spacing, case, accents and Unicode form."""
    decomposed = unicodedata.normalize("NFKD", text.strip()[:LONGEST_READ])
    return xxh3_64_intdigest(_UNSEEN.sub("", decomposed).casefold().encode(errors="replace"))
