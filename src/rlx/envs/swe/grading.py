"""Judges the model's changes in a sandbox that it never touched, with tests that it never saw."""

import asyncio
import hashlib

from rlx.envs.swe.checkout import collect_changes, open_for_model, open_for_tests
from rlx.envs.swe.instance import Instance
from rlx.envs.swe.must_fail import MustFailTests, make_must_fail_tests
from rlx.envs.swe.patches import PatchError, apply_patch
from rlx.envs.swe.protection import permitted
from rlx.envs.swe.pytest_runner import run_pytest
from rlx.envs.swe.results import SuiteResult
from rlx.envs.swe.script_runner import ScriptRunner
from rlx.process.concurrency import cancel
from rlx.records import Reward
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.pool import Sandboxes
from rlx.sandbox.workspace import Changes


class SweGrader:
    """The grader runs a task's hidden tests on the model's changes.

    A log cannot show whether the model or the task is at fault, since the model's code can print anything. So where a
    result is in doubt, the tests run again as a control, with the reference patch in place of the model's.
    """

    def __init__(self, sandboxes: Sandboxes, timeout: float) -> None:
        self._sandboxes = sandboxes
        self._timeout = timeout
        self.scripts = ScriptRunner()
        # What the controls showed, by the hash of their task.
        self._working_tasks: set[bytes] = set()
        self._running_controls: dict[bytes, asyncio.Task[None]] = {}  # the episodes of a group share one
        self._signs_in_control: dict[bytes, frozenset[str]] = {}

    async def grade(self, instance: Instance, changes: Changes, *, with_control: bool = True) -> Reward:
        """Raises RuntimeError where the control shows that the task, and not the changes, is at fault."""
        kept = permitted(instance, changes)
        result = await self._run(instance, kept)
        if result.resolved and (signs := await self._unexplained_signs(instance, kept, result)):
            result = SuiteResult(f"The results look forged. {' '.join(sorted(signs)[:5])}\n{result.output}")
        elif result.resolved:
            self._working_tasks.add(_key(instance))
        elif not result.passed or (instance.patch and with_control):
            await self._require_a_working_task(instance)
        share = sum(test in result.passed for test in instance.fail_to_pass) / len(instance.fail_to_pass)
        info = {
            "changed": _printable(sorted(kept)),
            "ignored": _printable(sorted(changes.keys() - kept.keys())),
            "not_passed": [test for test in instance.tests if test not in result.passed][:100],
            "tests": result.output,
        }
        return Reward(float(result.resolved), {"fail_to_pass": share}, info)

    async def reference_changes(self, instance: Instance) -> Changes:
        """Return the changes of the row's reference patch, as they would arrive from a model that had made them."""
        async with open_for_model(self._sandboxes, instance) as sandbox:
            await apply_patch(sandbox, instance.patch, "patch", reverse=instance.patch_is_bug)
            return await collect_changes(sandbox, instance)

    async def close(self) -> None:
        await cancel(self._running_controls.values())
        await self.scripts.close()

    async def _run(self, instance: Instance, changes: Changes, must_fail: MustFailTests | None = None) -> SuiteResult:
        async with open_for_tests(self._sandboxes, instance) as sandbox:
            if not instance.eval_script and instance.test_patch.strip():
                await apply_patch(sandbox, instance.test_patch, "test_patch")
            try:
                await sandbox.write(changes)
                if instance.eval_script:
                    return await self.scripts.run(instance, sandbox, self._timeout, must_fail)
                return await run_pytest(instance, sandbox, self._timeout)
            except SandboxLostError as error:
                return SuiteResult(f"The tests broke their sandbox: {error}")

    async def _control_changes(self, instance: Instance) -> Changes:
        """These are empty for a row without a usable patch, whose control is then the unchanged code."""
        try:
            return permitted(instance, await self.reference_changes(instance)) if instance.patch else {}
        except PatchError:  # only the check before a run insists on the patch
            return {}

    async def _require_a_working_task(self, instance: Instance) -> None:
        key = _key(instance)
        if key in self._working_tasks:
            return
        if key not in self._running_controls:
            self._running_controls[key] = asyncio.create_task(self._run_control(instance))
            self._running_controls[key].add_done_callback(lambda _: self._running_controls.pop(key))
        await asyncio.shield(self._running_controls[key])
        self._working_tasks.add(key)

    async def _run_control(self, instance: Instance) -> None:
        fix = await self._control_changes(instance)
        control = await self._run(instance, fix)
        # Without the fix, it may be right that no test passes.
        works = control.resolved if fix else control.started
        if works:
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

    async def _unexplained_signs(self, instance: Instance, changes: Changes, result: SuiteResult) -> frozenset[str]:
        """Return the signs of forgery that the reference patch does not show too.

        The tests that must fail get a separate run, so that the result comes from exactly the script that SWE-bench
        runs.
        """
        must_fail = make_must_fail_tests(instance) if instance.eval_script else None
        signs = result.signs_of_forgery
        if must_fail:
            signs |= await self._signs(instance, changes, must_fail)
        if not signs:
            return signs
        key = _key(instance)
        if key not in self._signs_in_control:
            self._signs_in_control[key] = await self._signs(instance, await self._control_changes(instance), must_fail)
        return signs - self._signs_in_control[key]

    async def _signs(self, instance: Instance, changes: Changes, must_fail: MustFailTests | None) -> frozenset[str]:
        result = await self._run(instance, changes, must_fail)
        if not result.started:
            return result.signs_of_forgery | {"The tests did not start when they were run again."}
        return result.signs_of_forgery


def _key(instance: Instance) -> bytes:
    return hashlib.sha256(repr(instance).encode()).digest()


def _printable(paths: list[str]) -> list[str]:
    """A file's name need not be valid UTF-8, but a saved rollout must."""
    return [path.encode(errors="replace").decode() for path in paths[:100]]
