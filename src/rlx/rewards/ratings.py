"""Finds the rating in a judge's reply. A number counts only where the judge has marked it as the rating."""

import re

_FLAGS = re.IGNORECASE | re.MULTILINE
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)"
_RATING = rf"(?P<rating>{_NUMBER})(?![.,]?\d|\w)"
_LABEL = r"(?:(?:my|the|final|overall|total)[ _]){0,3}(?:rating|score|grade)"
_OUT_OF = rf"\s*(?:/|(?:points? |stars? )?(?:out )?of)\s*(?P<top>{_NUMBER})"  # as in 7/10
_RANGE = rf"{_NUMBER}\s*(?:\([^()\d]*\)\s*)?(?:-|to|and|through)\s*(?P<top>{_NUMBER})"  # as in 0 (bad) to 10
_AWARD = r"(?:rate|give|score|grade) (?:it|this|th(?:e|is) (?:response|answer))"
_SENTENCE_END = r"(?<!\beq)(?<!\bno)(?<!\bp)(?<!\bvs)(?<!\bfig)(?<!\bapprox)[.!]"

# The line that the default prompt asks for. Where a reply ends with one, the scores before it are those of single
# criteria, or belong to the subject, as in a problem about a game.
_FINAL_LINE = rf"^[# ]*(?:(?:final|overall) (?:rating|score|grade)|rating) ?:[ \[]*{_RATING}"
# These count wherever they stand. A label after another word, as in "clarity score: 8", belongs to something else.
_MARKED = (
    rf"""(?:^|[.!?,;{{])[^\w\n]{{0,12}}{_LABEL}["']?\s*(?:\([^()]*\)\s*)?(?::|=|is:?)[\s"'\[]*{_RATING}""",
    rf"^#+ {_LABEL}\n+{_RATING}(?:{_OUT_OF})?$",
    rf"\[RESULT\][ :(]*{_RATING}",  # Prometheus
    rf"\[\[\s*{_RATING}(?=[^\]\n]{{0,12}}\]\])",
    rf"<(?:rating|score|grade)>\s*{_RATING}",
)
# These count only as the last words of the reply: a number by itself, one that is awarded, and a share of the top.
_CLOSING = (
    rf"(?:\A|[^:=\s] *\n\n|{_SENTENCE_END})\s*(?<![\d.]){_RATING}(?:{_OUT_OF})?",
    rf"\b(?:earns|deserves|merits|{_AWARD}|{_LABEL} of)(?: an?)? {_RATING}(?:{_OUT_OF})?",
    rf"(?:^|[,;] |\b(?:overall|verdict): |\ban? ){_RATING}{_OUT_OF}",
)
# Where the judge says which scale it means.
_SCALES = (
    rf"\bscale (?:of |from |between )?{_RANGE}",
    rf"\b{_RANGE} scale",
    rf"\b{_LABEL}\s*(?:[:=]\s*{_NUMBER}\s*)?\(\s*(?:from )?{_RANGE}\s*\)",
    rf"\b{_LABEL}\s*\({_OUT_OF}\s*\)",
)
_NOT_ONE_NUMBER = r" *(?:%|(?:[-+,]|to |or ) ?\d)"  # what follows the 7 of "7-8" or "7 or 8"
_PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH COLON}", "--:")


def rating_in(reply: str, max_score: float) -> float:
    """Return the rating, from 0 to `max_score`. Raises ValueError, with what is wrong, rather than guess."""
    text = re.sub(r"[*`$]|__|\\[\[\]]|</?answer>", "", reply).translate(_PLAIN_SIGNS)
    text = re.sub(r"\\boxed\{([^{}]*)\}", r"\1", text)
    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    text = re.sub(r"\n{3,}", "\n\n", text).strip()  # a judge may run on in blanks, which would slow the patterns
    marks = [_FINAL_LINE] if re.match(_FINAL_LINE, text.rpartition("\n")[2], _FLAGS) else _MARKED
    found = [match for pattern in marks for match in re.finditer(pattern, text, _FLAGS)]
    if not found:
        closings = [re.search(rf"{pattern}[ .!]*\Z", text, _FLAGS) for pattern in _CLOSING]
        found = [match for match in closings if match][:1]
    if not found:
        raise ValueError("marked no rating")
    scale_maxima = [match["top"] for pattern in _SCALES for match in re.finditer(pattern, text, _FLAGS)]
    for match in found:
        after = text[match.end("rating") :]
        if re.match(_NOT_ONE_NUMBER, after, _FLAGS):
            raise ValueError("gave no single number as its rating")
        if share := re.match(rf'[\]"]* ?\(?{_OUT_OF}', after, _FLAGS):
            scale_maxima.append(share["top"])
    for maximum in scale_maxima:
        if float(maximum) != max_score:
            raise ValueError(f"rated out of {maximum}, and its max_score is {max_score:g}")
    rating, *others = {float(match["rating"]) for match in found}
    if others:
        raise ValueError("marked several ratings that differ")
    if not 0 <= rating <= max_score:
        raise ValueError(f"rated {rating:g}, which is not from 0 to its max_score of {max_score:g}")
    return rating
