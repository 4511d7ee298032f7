from datetime import datetime

import pytest

from rlx.chat.template_date import with_date
from tests.support.models import make_tokenizer

TODAY = datetime(1999, 2, 3, 4, 5)


def render(template):
    return make_tokenizer().apply_chat_template(
        [{"role": "user", "content": "?"}], chat_template=template, tokenize=False
    )


@pytest.mark.parametrize("format", ["%d %b %Y", "%Y-%m-%d", "%A, %B %-d at %H:%M", "100%%d on %d"])
@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}\n a{% endif %}"])
def test_a_template_prints_the_given_date_and_is_otherwise_the_same(start, format):
    template = start + "{% if strftime_now is defined %}{% set date = DATE %}{% endif %}{{ 'On ' + date }}."
    found = render(with_date(template.replace("DATE", f"strftime_now({format!r})"), TODAY))
    assert found == render(template.replace("DATE", repr(TODAY.strftime(format))))
