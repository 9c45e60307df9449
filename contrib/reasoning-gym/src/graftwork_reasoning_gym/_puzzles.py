"""Recognises different wordings of one puzzle."""

import json
from typing import Any

# An entry's whole metadata would not do. For `acre` it is empty and for `aiw` nearly so, which
# would hold out whole answers. For `n_queens` it differs between entries with the same question.
PUZZLE_FIELDS = {
    "advanced_geometry": "task_type A B C",
    "basic_arithmetic": "expression",
    "bf": "bf_program",
    "calendar_arithmetic": (
        "task year month ordinal weekday first_day start_date end_date target_date"
    ),
    "color_cube_rotation": "initial_state rotations target_side",
    "countdown": "numbers target",
    "figlet_font": "font answer",
    "intermediate_integration": "integrand",
    "kakurasu": "row_sums col_sums",
    "knights_knaves": "statements",
    "letter_jumble": "answer",
    "modulo_grid": "answer",
    "polynomial_equations": "polynomial_expr",
    "polynomial_multiplication": "polynomial_expr",
    "quantum_lock": "initial_state initial_value target_value buttons",
    "rubiks_cube": "example_correct_answer",  # since several scrambles lead to one cube
    "sentence_reordering": "answer",
    "simple_equations": "equation",
    "simple_geometry": "known_angles",
    "simple_integration": "integrand",
    "survo": "puzzle",
    "tsumego": "board",
}
"""For the tasks that pose a puzzle in several ways, the fields of an entry that say which it is."""


def puzzle_of(entry: dict[str, Any]) -> str:
    """A text that all wordings of the entry's puzzle share. For most tasks, the question."""
    fields = {**entry["metadata"], "answer": entry["answer"]}
    task = fields.get("source_dataset", "")
    values = [fields.get(name) for name in PUZZLE_FIELDS.get(task, "").split()]
    if all(value is None for value in values):
        return str(entry["question"])
    return json.dumps([task, *values], default=str)
