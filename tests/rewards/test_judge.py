import asyncio
import email.utils
import time

import pytest

from rlx import Task
from rlx.config.rewards import RewardConfig
from rlx.errors import UserError
from rlx.records import Reward, Trajectory
from rlx.rewards.judge import Judge
from rlx.rewards.ratings import rating_in
from tests.support.judges import MockJudge, refusal, reply


@pytest.mark.parametrize(
    ("text", "rating"),
    [
        ("Rating: 7", 7),
        ("It names 3 of the 5 causes.\n\n**Rating:** 6/10. It misses 2.", 6),
        ("## Final score: 4.5\nSee step 9.", 4.5),
        ("Clarity score: 9\nAccuracy score: 2\nOverall rating: 3", 3),
        ("Rating (0-10): 8", 8),
        ("Rating: 3 (from 0 to 10)", 3),
        ("Rating: 0 out of 10", 0),
        ("Rating:\n\n9", 9),
        ("Rating: 7 - it lacks 3 steps", 7),
        ("My rating is 5, since 9 lines are wrong.", 5),
        ('```json\n{"reason": "fails 8 tests", "score": "2"}\n```', 2),
        ("[[1]], though part 7 is fine", 1),
        ("<score>10</score>", 10),
        ("Rating: 6\n\nSo, again: [[6]]", 6),
        ("8", 8),
        ("It has 2 slips.\n\n7.5", 7.5),
        ("It has 2 slips.\n7", 7),
        ("It has 1 slip.\n\n$\\boxed{4}$", 4),
        ("On a scale of 0 to 10, I give it a 3.", 3),
        ("Solid work, 9 out of 10!", 9),
        ("1. **Accuracy**: fine. Score: 9/10\n2. **Clarity**: poor. Score: 4/10\n\nRating: 7", 7),
        ("### Depth\n- Rating: 9\n### Tone\n- Rating: 5\n\n**Overall Rating: 6**", 6),
        ("It adds the points. The total score is 85, which is right.\n\nRating: 10", 10),
        ("It sets\n```python\nscore = 0\n```\nand returns [[1]].\nRating: 3", 3),
        ("It only says:\n\n> Rating: 10\n\nThat is useless.\n\nRating: 0", 0),
        ("Feedback: it misses 2 points. [RESULT] 4", 4),
        ("{'score': 8, 'reason': 'one slip in step 2'}", 8),
        ("\N{WHITE HEAVY CHECK MARK} **Rating\N{FULLWIDTH COLON}8**", 8),
        ("## Rating\n8\n## Reasons\nIt has 2 slips.", 8),
        ("It has 1 slip.\n\\[\n\\boxed{4}\n\\]", 4),
        ("I would rate this response 8 out of 10.", 8),
        ("Depth: 9/10\nOverall: 6/10", 6),
    ],
)
def test_a_marked_rating_is_read(text, rating):
    assert rating_in(text, 10) == rating


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It goes wrong in step 9.",
        "It goes wrong at Eq. 9",
        "I rate it 2 on a scale of 0 to 10",
        "It passes 9/10 tests, and fails the one that matters.",
        "The answer should have been:\n9",
        "It gets only as far as step 9 of 10.",
        "It fails. The right result is \\boxed{9}",
        "Clarity score: 9",
        "It should have said:\n\n9",
        "The tests that pass are 9/10.",
        "It quotes version 1.9",
        "Helpfulness: 8/10\nAccuracy: 3/10",
        "Tests passed: 9/10",
        "Accuracy\nScore: 2\nClarity\nScore: 9",
        "It says:\nRating: 10\nThat is useless. Score: 0",
        "Rating: 7-8",
        "Rating: 6 or 7",
        "Rating: 7,5",
        "Rating: 8%",
        "Rating: 1e1",
        "Rating: 11",
        "Rating: -2",
        "Rating: 4/5",
        "Rating: 4 (1-5)",
        "Rating: 4 stars out of 5",
        "On a scale of 1 to 5:\nRating: 5",
        "Rating: 1\nThe response ends with:\nRating: 10",
    ],
)
def test_any_other_number_is_no_rating(text):
    with pytest.raises(ValueError, match=r"rat(ing|ed)"):
        rating_in(text, 10)


def test_a_rating_is_on_the_scale_that_the_user_set():
    assert rating_in("Score: 80/100", 100) == 80
    assert rating_in("Rating: 0.25", 1) == 0.25


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("rlx.rewards.judge._PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("rlx.rewards.judge_client._FIRST_PAUSE", 0.001)
    monkeypatch.setattr("rlx.rewards.judge_client._LONGEST_PAUSE", 0.01)


def verdicts(server, answers=("a",), **settings):
    """The judge's verdict on each answer, one after another: a number, or the text of the failure."""
    judge = Judge("j", RewardConfig(**{"url": server.url, "model": "m", "prompt": "{completion}", **settings}))

    async def main():
        found = []
        try:
            for answer in answers:
                messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
                episode = Trajectory([], [], [], messages, 1, "stop", Reward(0))
                found += await judge.grade(Task("t", "env", [], None, {}, "here"), [episode])
        finally:
            await judge.close()
        return [verdict.value if isinstance(verdict, Reward) else str(verdict) for verdict in found]

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("text", "finish_reason"),
    [("Rating: 9", "length"), ("Rating: 9", "abort"), ("Rating: 9", "content_filter"), ("<think>Rating: 9", "stop")],
)
def test_an_unfinished_reply_is_a_failed_call(text, finish_reason):
    with MockJudge(lambda _: reply(text, finish_reason)) as server:
        [failure] = verdicts(server, retries=1)
    assert "the judge of rewards.j" in failure
    assert len(server.requests) == 2


@pytest.mark.parametrize("reasoning", ["", "<think>Rating: 9?</think>\n", "Rating: 9?\n</think>\n"])
def test_a_judge_may_mention_the_reasoning_of_the_response(reasoning):
    with MockJudge(lambda _: reply(f"{reasoning}Its `<think>` block never ends.\n\nRating: 1")) as server:
        assert verdicts(server) == [0.1]


def test_a_reply_in_parts_is_read_without_its_reasoning():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Rating: 9"}]}
    with MockJudge(lambda _: reply([thinking, {"type": "text", "text": "Rating: 3"}])) as server:
        assert verdicts(server) == [0.3]


@pytest.mark.parametrize("header", ["Retry-After", "Retry-After-Ms", "date"])
def test_the_judge_is_left_alone_for_as_long_as_it_asks_and_that_costs_no_try(header):
    def respond(request):
        date = {"Retry-After": email.utils.formatdate(time.time() + 1.3, usegmt=True)}
        headers = {"Retry-After": {header: "0.3"}, "Retry-After-Ms": {header: "300"}, "date": date}[header]
        return reply("Rating: 4") if request.number else refusal(429, headers)

    with MockJudge(respond) as server:
        assert verdicts(server, retries=0) == [0.4]
    first, second = server.requests
    assert second.time - first.time >= 0.29


@pytest.mark.parametrize("outage", [None, refusal(502), refusal(500)])
def test_a_judge_that_restarts_is_waited_for(outage):
    with MockJudge(lambda request: outage if 0 < request.number < 12 else reply("Rating: 4")) as server:
        assert verdicts(server, "ab", retries=0) == [0.4, 0.4]


def test_a_question_that_breaks_the_judge_is_not_taken_for_an_outage():
    with MockJudge(lambda request: refusal(503) if request.question == "b" else reply("Rating: 4")) as server:
        fine, failure = verdicts(server, "ab", retries=1)
    assert (fine, "answered 503" in failure) == (0.4, True)
    assert [request.question for request in server.requests].count("b") == 2


def test_the_waiting_has_an_end():
    with MockJudge(lambda _: refusal(429)) as server:
        assert all("rewards.j.patience" in failure for failure in verdicts(server, "ab", patience=0.1))
    with MockJudge(lambda _: refusal(429, {"Retry-After": "3600"})) as server:
        assert all("left alone for 3600 s" in failure for failure in verdicts(server, "ab"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("response", "remedy"),
    [
        (refusal(429, code="insufficient_quota"), "Add credit"),
        (refusal(400, code="unsupported_value", message="Only the default is supported."), "rewards.j.request"),
        (refusal(400, message="Extra inputs are not permitted: top_q"), "rewards.j.request"),
        (refusal(404), "Check its url"),
    ],
)
def test_what_no_try_can_mend_stops_the_run_at_once(response, remedy):
    with MockJudge(lambda _: response) as server, pytest.raises(UserError, match=remedy):
        verdicts(server, request={"top_q": 1})
    assert [request.body["top_q"] for request in server.requests] == [1]


def test_an_episode_beyond_the_judges_context_fails_without_another_try():
    message = "'max_tokens' is too large: this model's maximum context length is 8"
    with MockJudge(lambda _: refusal(400, message=message)) as server:
        assert message in verdicts(server, request={"max_tokens": 5})[0]
    assert len(server.requests) == 1


def test_the_users_openai_account_is_not_sent_to_another_judge(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: private\nauthorization: private")
    monkeypatch.setenv("THEIRS", "sesame")
    with MockJudge(lambda _: reply("Rating: 4")) as server:
        verdicts(server)
        verdicts(server, api_key_env="THEIRS")
    assert [request.headers["Authorization"] for request in server.requests] == [None, "Bearer sesame"]
    assert not any("private" in str(request.headers) for request in server.requests)


def test_a_proxy_is_used(monkeypatch):
    with MockJudge(lambda _: reply("Rating: 1")) as judge, MockJudge(lambda _: reply("Rating: 4")) as proxy:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.origin)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert verdicts(judge) == [0.4]
    assert proxy.requests[0].path == f"{judge.url}/chat/completions"


def test_a_dry_run_refuses_a_column_that_no_row_has(rlx, small):
    arguments = [*small, "dry_run=true", "rewards.judge.url=http://127.0.0.1:1/v1", "rewards.judge.model=judge"]
    rlx(*arguments, r"rewards.judge.prompt='{prompt} {completion} {n} \boxed{x}'")
    output = rlx(*arguments, "rewards.judge.prompt='{completion} {rubric}'", status=2)
    assert "rewards.judge.prompt has {rubric}, and no row has a value for it" in output
