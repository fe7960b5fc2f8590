"""Grades untrusted solutions against tests that they cannot see or disturb."""

from codemode.judge.grade import CaseGrade, Grade, Verdict
from codemode.judge.judge import Judge
from codemode.judge.languages import LANGUAGES, LanguageUnavailable
from codemode.judge.task import BadTask

__all__ = ["LANGUAGES", "BadTask", "CaseGrade", "Grade", "Judge", "LanguageUnavailable", "Verdict"]
