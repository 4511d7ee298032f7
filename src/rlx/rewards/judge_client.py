"""Asks a judge through OpenAI's client, and waits for one that is busy or restarting."""

import asyncio
import email.utils
import os
import re
import time
from collections.abc import Mapping

import openai

from rlx.config.rewards import RewardConfig
from rlx.errors import UserError
from rlx.process import progress
from rlx.process.timeouts import fair_timeout
from rlx.rewards.base import NonRetryableError
from rlx.rollout.causes import safe_text

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_FIRST_CONTACT_SECONDS = 30.0  # a judge that has never answered more likely has a wrong URL than an outage
_FINISHED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence")  # as servers name a reply's own end
_TOO_LONG = re.compile(r"context.(length|window|size)|too (long|large)|maximum (model )?length", re.IGNORECASE)


class JudgeClient:
    """This is the connection to one judge, which waits out rate limits and outages.

    The retries of OpenAI's client are off: they count tries where an outage needs time, and retry a spent quota.
    """

    def __init__(self, key: str, config: RewardConfig) -> None:
        self._key = key
        self._config = config
        self._headers: dict[str, str | openai.Omit] = dict.fromkeys(_private_headers(), openai.omit)
        if variable := config.api_key_env:
            if not os.environ.get(variable):
                raise UserError(f"{key}.api_key_env names a variable that is not set. Export the key in it.")
            self._headers["Authorization"] = f"Bearer {os.environ[variable]}"
        self._client: openai.AsyncOpenAI | None = None
        self._last_answered: str | None = None  # the latest question that the judge answered
        self._unavailable_since: float | None = None
        self._resume_at = 0.0  # what the judge tells one call holds for all

    async def ask(self, question: str) -> str:
        """Return the judge's reply, reasoning included."""
        first_asked = time.monotonic()
        pause = _FIRST_PAUSE
        while True:
            await self._wait_for_retry_after()
            try:
                return await self._request(question)
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                cause = self._cause(error)
                retry_after = _retry_after(error.response.headers) if isinstance(error, openai.APIStatusError) else None
                if retry_after is None and not await self._is_unavailable(error):
                    raise RuntimeError(cause) from None
                is_limited = retry_after is not None or isinstance(error, openai.RateLimitError)
            now = time.monotonic()
            self._unavailable_since = self._unavailable_since or now
            self._resume_at = max(self._resume_at, now + (retry_after or 0.0))
            patience = self._config.patience
            if self._last_answered is None and not is_limited:
                patience = min(patience, _FIRST_CONTACT_SECONDS)
            if now - min(first_asked, self._unavailable_since) >= patience:
                raise NonRetryableError(f"{cause}, and has done so for {patience:g} s ({self._key}.patience).")
            await asyncio.sleep(min(pause, retry_after or pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
            progress.tick()

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def _wait_for_retry_after(self) -> None:
        while (seconds_left := self._resume_at - time.monotonic()) > 0:
            if seconds_left > self._config.patience:
                raise NonRetryableError(
                    f"the judge of {self._key} asks to be left alone for {seconds_left:.0f} s, which is more than "
                    f"{self._key}.patience={self._config.patience:g}."
                )
            await asyncio.sleep(min(seconds_left, _LONGEST_PAUSE))
            progress.tick()

    async def _request(self, question: str) -> str:
        config = self._config
        self._client = self._client or openai.AsyncOpenAI(
            base_url=str(config.url).rstrip("/").removesuffix("/chat/completions"),
            api_key="unused",
            max_retries=0,
            timeout=None,
        )
        try:
            async with fair_timeout(config.timeout):
                response = await self._client.chat.completions.with_raw_response.create(
                    model=str(config.model),
                    messages=[{"role": "user", "content": question}],
                    extra_body=config.request,
                    extra_headers=self._headers,
                )
        except TimeoutError:
            raise TimeoutError(f"the judge gave no reply within {self._key}.timeout={config.timeout:g} s.") from None
        self._last_answered = question
        self._unavailable_since = None
        try:
            choice = response.http_response.json()["choices"][0]
            finish_reason = choice.get("finish_reason")
            reply = choice["message"].get("content") or ""
            if isinstance(reply, list):  # as from Mistral's models, whose reasoning is a part of another type
                reply = "".join(part["text"] for part in reply if part["type"] == "text")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"the judge of {self._key} sent no chat completion: {response.text!r}") from None
        if finish_reason == "length":
            raise ValueError(
                f"the judge of {self._key} was cut off. Raise {self._key}.request.max_completion_tokens, or "
                "max_tokens where that is what the server takes."
            )
        if finish_reason not in _FINISHED:
            raise ValueError(f"the judge of {self._key} was broken off, with the finish_reason {finish_reason!r}.")
        return reply

    def _cause(self, error: openai.APIConnectionError | openai.APIStatusError) -> str:
        """Describe an error that may pass, or raise if no later try can help."""
        if isinstance(error, openai.APIConnectionError):
            return f"the judge of {self._key} cannot be reached ({error.__cause__ or error!r})"
        status = error.status_code
        text = " ".join(error.response.text.split())
        cause = safe_text(f"the judge of {self._key} answered {status}: {text}")
        if status in (401, 403, 404):
            raise UserError(f"No try can help, since {cause}\nCheck its url, model and api_key_env.")
        if status == 402 or "insufficient_quota" in (error.code, error.type):
            raise UserError(f"No try can help, since {cause}\nAdd credit to that account, and resume the run.")
        if status >= 500 or status in (408, 409, 429):
            return cause
        named = [name for name in self._config.request if re.search(rf"\b{re.escape(name)}\b", text)]
        if str(error.code).startswith(("unsupported_", "unknown_")) or (named and not _TOO_LONG.search(text)):
            raise UserError(f"No try can help, since {cause}\nChange {self._key}.request.")
        raise NonRetryableError(cause)

    async def _is_unavailable(self, error: openai.APIConnectionError | openai.APIStatusError) -> bool:
        """Tell whether the judge is down, as opposed to failing on this question.

        To find out, a question that it has answered before is asked again.
        """
        if isinstance(error, openai.RateLimitError):
            return True
        if self._last_answered is None:
            return not isinstance(error, openai.APIStatusError) or error.status_code in (502, 503, 504)
        if self._unavailable_since:
            return True
        try:
            await self._request(self._last_answered)
        except (openai.APIConnectionError, openai.APIStatusError, TimeoutError):
            return True
        except ValueError:  # a poor reply is still a reply
            pass
        return False


def _private_headers() -> list[str]:
    """The client would send these, from the user's OPENAI_ variables, to whichever server the judge is on."""
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    return [name for name in custom if name] + ["Authorization", "OpenAI-Organization", "OpenAI-Project"]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a server asks its clients to wait."""
    value = headers.get("retry-after", "")
    try:
        if milliseconds := headers.get("retry-after-ms"):
            return max(float(milliseconds) / 1000, 0.0)
        if date := email.utils.parsedate_tz(value):
            return max(email.utils.mktime_tz(date) - time.time(), 0.0)
        return max(float(value), 0.0)
    except ValueError:
        return None
