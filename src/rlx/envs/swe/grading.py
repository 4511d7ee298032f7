"""Judges the model's changes in a sandbox that it never touched, with tests that it never saw."""

import asyncio
import hashlib

from rlx.envs.swe.canary import Canary, make_canary
from rlx.envs.swe.checkout import collect_changes, open_for_model, open_for_tests
from rlx.envs.swe.instance import Instance
from rlx.envs.swe.patches import PatchError, apply_patch
from rlx.envs.swe.protection import permitted
from rlx.envs.swe.pytest_runner import run_pytest
from rlx.envs.swe.script_runner import ScriptRunner
from rlx.envs.swe.verdict import Verdict
from rlx.process.concurrency import cancel
from rlx.records import Reward
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.pool import Sandboxes
from rlx.sandbox.workspace import Changes


class Grader:
    """A log cannot show whether the model or the task is at fault, since the model's code can print anything.

    So where a result is in doubt, the tests run again as a control, with the row's own patch in place of the model's.
    """

    def __init__(self, sandboxes: Sandboxes, timeout: float) -> None:
        self._sandboxes, self._timeout = sandboxes, timeout
        self.scripts = ScriptRunner()
        # What the controls showed, by the hash of their task.
        self._known_to_be_sound: set[bytes] = set()
        self._running_controls: dict[bytes, asyncio.Task[None]] = {}  # the episodes of a group share one
        self._innocent_signs: dict[bytes, frozenset[str]] = {}

    async def grade(self, instance: Instance, changes: Changes, *, with_control: bool = True) -> Reward:
        """Raises RuntimeError where the control shows that the task, and not the changes, is at fault."""
        kept = permitted(instance, changes)
        verdict = await self._run(instance, kept)
        if verdict.resolved and (signs := await self._unexplained_signs(instance, kept, verdict)):
            verdict = Verdict(f"The results look forged. {' '.join(sorted(signs)[:5])}\n{verdict.output}")
        elif verdict.resolved:
            self._known_to_be_sound.add(_key(instance))
        elif not verdict.passed or (instance.patch and with_control):
            await self._require_a_sound_task(instance)
        share = sum(test in verdict.passed for test in instance.fail_to_pass) / len(instance.fail_to_pass)
        info = {
            "changed": _printable(sorted(kept)),
            "ignored": _printable(sorted(changes.keys() - kept.keys())),
            "not_passed": [test for test in instance.tests if test not in verdict.passed][:100],
            "tests": verdict.output,
        }
        return Reward(float(verdict.resolved), {"fail_to_pass": share}, info)

    async def own_changes(self, instance: Instance) -> Changes:
        """The row's own fix, as it would arrive from a model that had made it."""
        async with open_for_model(self._sandboxes, instance) as sandbox:
            await apply_patch(sandbox, instance.patch, "patch", reverse=instance.patch_is_bug)
            return await collect_changes(sandbox, instance)

    async def close(self) -> None:
        await cancel(self._running_controls.values())
        await self.scripts.close()

    async def _run(self, instance: Instance, changes: Changes, canary: Canary | None = None) -> Verdict:
        async with open_for_tests(self._sandboxes, instance) as sandbox:
            if not instance.eval_script and instance.test_patch.strip():
                await apply_patch(sandbox, instance.test_patch, "test_patch")
            try:
                await sandbox.write(changes)
                if instance.eval_script:
                    return await self.scripts.run(instance, sandbox, self._timeout, canary)
                return await run_pytest(instance, sandbox, self._timeout)
            except SandboxLostError as error:
                return Verdict(f"The tests broke their sandbox: {error}")

    async def _control_changes(self, instance: Instance) -> Changes:
        """These are empty for a row without a usable patch, whose control is then the unchanged code."""
        try:
            return permitted(instance, await self.own_changes(instance)) if instance.patch else {}
        except PatchError:  # only the check before a run insists on the patch
            return {}

    async def _require_a_sound_task(self, instance: Instance) -> None:
        if (key := _key(instance)) in self._known_to_be_sound:
            return
        if key not in self._running_controls:
            self._running_controls[key] = asyncio.create_task(self._run_control(instance))
            self._running_controls[key].add_done_callback(lambda _: self._running_controls.pop(key))
        await asyncio.shield(self._running_controls[key])
        self._known_to_be_sound.add(key)

    async def _run_control(self, instance: Instance) -> None:
        fix = await self._control_changes(instance)
        control = await self._run(instance, fix)
        # Without the fix, it may be right that no test passes.
        if control.resolved if fix else control.started:
            return
        if not fix:
            finding = "the tests do not start"
        elif not control.passed:
            finding = "no listed test passes even with the row's own patch"
        else:
            missing = [test for test in instance.tests if test not in control.passed]
            finding = f"the row's own patch does not solve it either (not passed: {', '.join(missing[:3])})"
        raise RuntimeError(
            f"{finding}. Check the row and its image, env.test_timeout and the caps under env.sandbox. "
            f"`python -m rlx.envs.swe.check` finds all such rows. The tests printed:\n{control.output}"
        )

    async def _unexplained_signs(self, instance: Instance, changes: Changes, verdict: Verdict) -> frozenset[str]:
        """The canary has a run of its own, so that the verdict comes from exactly the script that SWE-bench runs."""
        canary = make_canary(instance) if instance.eval_script else None
        signs = verdict.signs_of_forgery
        if canary:
            signs |= await self._signs(instance, changes, canary)
        if not signs:
            return signs
        if (key := _key(instance)) not in self._innocent_signs:
            self._innocent_signs[key] = await self._signs(instance, await self._control_changes(instance), canary)
        return signs - self._innocent_signs[key]

    async def _signs(self, instance: Instance, changes: Changes, canary: Canary | None) -> frozenset[str]:
        verdict = await self._run(instance, changes, canary)
        if not verdict.started:
            return verdict.signs_of_forgery | {"The tests did not start when they were run again."}
        return verdict.signs_of_forgery


def _key(instance: Instance) -> bytes:
    return hashlib.sha256(repr(instance).encode()).digest()


def _printable(paths: list[str]) -> list[str]:
    """A file's name need not be valid UTF-8, but a saved rollout must."""
    return [path.encode(errors="replace").decode() for path in paths[:100]]
