"""Makes a chat template print a given date as today's."""

import re
from datetime import datetime

# transformers lets only plain data into a template, and no function. So a macro takes the place of its strftime_now.
# The closing newline is dropped in rendering, and leaves the template's first line at the start of a line.
_MACRO = r"""{% macro strftime_now(format) %}
{%- set date = namespace(text=format.replace("%%", "\0")) %}
{%- for directive, value in VALUES.items() %}{% set date.text = date.text.replace(directive, value) %}{% endfor %}
{{- date.text.replace("\0", "%") }}
{%- endmacro %}
"""


def with_date(template: str, today: datetime) -> str:
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall(r"%[-_0^]?[A-Za-z]", template)))
    values = {directive: today.strftime(directive) for directive in directives}
    return _MACRO.replace("VALUES", repr(values)) + template
