"""Real English that needs no download: the language reference that ships with Python."""

import hashlib
import re
from pydoc_data.topics import topics

_TOKEN = re.compile(r"\w+(?:[’'-]\w+)*|[.,;:?!()]")
_MIN_WORDS = 8


def sample_lines(is_tokenised: bool) -> list[str]:
    """One paragraph of prose a line: as written, or in lower case with punctuation split off."""
    paragraphs = (p.strip() for topic in topics.values() for p in re.split(r"\n\s*\n", topic))
    prose = (p for p in paragraphs if p[:1].isupper() and p[-1] in ".:" and "::=" not in p)
    tokens = (_TOKEN.findall(p.lower()) if is_tokenised else p.split() for p in prose)
    # Topics repeat each other, which would put validation text into the training text.
    lines = {" ".join(words) for words in tokens if len(words) >= _MIN_WORDS}
    # In hash order, the text held out at the end is drawn from every topic.
    return sorted(lines, key=lambda line: hashlib.sha256(line.encode()).digest())
