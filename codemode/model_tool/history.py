"""What a session's model tools remember between scripts, and what they tell the model of it."""

from codemode.runtime.result import Result

RESUMABLE_RUNS = 8
HOW_TO_RESUME = 'To avoid repeating these calls, send the fixed script with "resume": "{}".'
UNKNOWN_RESUME_ID = (
    "There is no run to resume with the id {!r:.50}. Without `resume`, every call in the script is made "
    "anew, so leave out those that must not be repeated."
)
_TRIES_BEFORE_A_WORD = 3


class History:
    """The failed runs that a model can resume by id, and how often its latest script has failed."""

    def __init__(self) -> None:
        self._resumable: dict[str, Result] = {}
        self._ids_given = 0
        self._failing_script = ""
        self._failures = 0

    def take(self, resume_id: str) -> Result | None:
        """Removes the run: if its repair is cancelled, the record no longer tells all that was done."""
        return self._resumable.pop(resume_id, None)

    def put_back(self, resume_id: str, result: Result) -> None:
        """For a repair that never began."""
        if result.status != "paused":
            self._resumable[resume_id] = result

    def add(self, script: str, resume_id: str | None, result: Result) -> None:
        """Remembers a run, and adds to its notes what the model should do next."""
        if result.status == "paused":  # Only the host resumes it, so the model cannot answer for a person.
            return
        if resume_id or (not result.ok and _left_a_trace(result)):
            self._keep(resume_id, result)
        failing = "" if result.ok else script.strip()
        self._failures = self._failures + 1 if failing and failing == self._failing_script else 1
        self._failing_script = failing
        if self._failures >= _TRIES_BEFORE_A_WORD:
            result.notes.append(
                f"This same script has now failed {self._failures} times in a row. Change it."
            )

    def _keep(self, resume_id: str | None, result: Result) -> None:
        # One id follows a run through its repairs, so an old id cannot repeat a later attempt's calls.
        if not resume_id:
            self._ids_given += 1
            resume_id = f"r{self._ids_given}"
        self._resumable[resume_id] = result
        if len(self._resumable) > RESUMABLE_RUNS:
            del self._resumable[next(iter(self._resumable))]
        if not result.ok:
            result.notes.append(HOW_TO_RESUME.format(resume_id))


def _left_a_trace(result: Result) -> bool:
    return any(call.took_effect or call.status == "unknown" for call in result.calls)
