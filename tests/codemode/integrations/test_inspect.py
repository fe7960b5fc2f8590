"""The provider under Inspect's own conformance checks, and in a whole evaluation."""

import asyncio
import os

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util._sandbox import self_check

from codemode.integrations.inspect_ai import CodeModeConfig, CodeModeSandboxEnvironment

OTHER_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


def in_sample(work, config=None):
    async def main():
        environments = await CodeModeSandboxEnvironment.sample_init("task", config, {})
        try:
            return await work(environments["default"])
        finally:
            await CodeModeSandboxEnvironment.sample_cleanup("task", config, environments, False)

    return asyncio.run(main())


def test_inspects_own_checks_pass():
    names = sorted(set(self_check.__all__) - OTHER_USERS)
    assert len(names) > 40

    async def check(environment):
        async def in_turn(names):
            for name in names:
                await getattr(self_check, name)(environment)

        # Those of timeouts mostly sleep, and share no files, so they run beside the rest.
        slow = [name for name in names if "timeout" in name]
        await asyncio.gather(
            in_turn([name for name in names if name not in slow]), *(in_turn([name]) for name in slow)
        )

    in_sample(check)


def test_no_path_leads_to_the_hosts_files(tmp_path):
    (secret := tmp_path / "secret").write_text("hunter2")
    (tmp_path / "open.toml").write_text('extends = "workspace"\nread = ["secret"]')

    async def through_a_link(environment):
        await environment.exec(["ln", "-s", str(secret), "link"])
        with pytest.raises(OSError, match="link"):
            await environment.write_file("link", "changed")
        return await environment.read_file("link")

    with pytest.raises((FileNotFoundError, PermissionError)):
        in_sample(through_a_link)
    assert in_sample(through_a_link, str(tmp_path / "open.toml")) == "hunter2"


def test_a_sample_keeps_its_processes_and_outlives_a_limit():
    async def work(environment):
        await environment.exec(["sh", "-c", "sleep 20 & echo $! > pid"])
        assert (await environment.exec(["sh", "-c", "kill $(cat pid)"])).success
        stopped = await environment.exec(["sh", "-c", "head -c 400M /dev/zero | tail; sleep 20"])
        assert (stopped.returncode, "memory limit" in stopped.stderr) == (137, True)
        assert (await environment.exec(["no-such-program"])).returncode == 127
        return (await environment.exec(["realpath", "-e", "pid"])).stdout.strip()

    file = in_sample(work, CodeModeConfig(memory=100 << 20))
    assert file.endswith("/pid")
    assert not os.path.exists(os.path.dirname(file))


def test_an_evaluation_names_the_provider(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    def reply(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("model", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call("model", "bash", {"command": "sort numbers | head -1"})
        output.usage = ModelUsage()  # or the scripted model would download a tokenizer to count with
        return output

    task = inspect_ai.Task(
        dataset=[Sample("Which is least?", target="17", files={"numbers": "42\n17\n"})],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        sandbox="codemode",
    )
    model = get_model("mockllm/model", custom_outputs=reply)
    [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert log.samples[0].output.completion.strip() == "17"
