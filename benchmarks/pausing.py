"""What paused scripts hold, and how the time to save and resume grows with the number of calls."""

import argparse
import time

import psutil

from codemode import CodeMode, Pause, Tool


def later(call):
    raise Pause


def timed(work):
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1000


def processes():
    time.sleep(1)  # The pool refills its spares, and the last worker is reaped.
    return len(psutil.Process().children(recursive=True))


def many_scripts(cm, count):
    cm.run_sync("1")
    before = processes()
    paused, took = timed(lambda: [cm.run_sync(f"tools.pay({n})", approve=later).ledger for n in range(count)])
    print(f"{count:,} paused scripts: {took / count:.1f} ms each; processes: {before}, then {processes()}")
    for n, ledger in enumerate(paused):
        assert cm.run_sync(f"tools.pay({n})", resume=ledger, approve=lambda call: True).value == n


def many_calls(cm, count, argument):
    script, lines = f"for n in range({count - 1}): tools.note({argument})\ntools.pay(7)", []
    paused, running = timed(lambda: cm.run_sync(script, approve=later))
    text, saving = timed(lambda: paused.ledger)
    done, resuming = timed(lambda: cm.run_sync(script, resume=text, approve=lambda call: True))
    _, checkpoints = timed(lambda: cm.run_sync(script, approve=later, checkpoint=lines.append))
    assert done.value == 7, done.text
    print(
        f"{count:,} calls of note({argument}): run {running:.0f} ms, save {saving:.1f} ms, "
        f"resume {resuming:.0f} ms, run with checkpoints {checkpoints:.0f} ms, ledger {len(text):,} bytes"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", type=int, default=1000)
    options = parser.parse_args()
    tools = [Tool.from_function(lambda n: n, name=name, inline=True) for name in ("note", "pay")]
    with CodeMode(tools, ask=["pay"]) as cm:
        many_scripts(cm, options.scripts)
        for argument in ("n", "0"):  # Calls that are all alike are the hardest to match.
            for count in (1000, 10_000):
                many_calls(cm, count, argument)


if __name__ == "__main__":
    main()
