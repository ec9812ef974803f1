"""A short search for a baseline's fastest settings."""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]
Choices = dict[str, list[Any]]  # The values of each setting, with the recommended one first.

_MAX_TIME_RATIO = 0.95  # Trials are short, so a margin keeps timing noise from displacing the recommended value.


def get_recommended_settings(choices: Choices) -> Settings:
    return {name: values[0] for name, values in choices.items()}


def search_settings(choices: Choices, measure_seconds: Callable[[Settings], float]) -> dict[str, Any]:
    """Run coordinate descent over `choices`, moving to a neighboring value while it is clearly faster."""
    best = get_recommended_settings(choices)
    best_seconds = measure_seconds(best)
    trials: list[dict[str, Any]] = [{"settings": best, "seconds": best_seconds}]
    for name, values in choices.items():
        values = sorted(values)
        while True:
            index = values.index(best[name])
            for value in values[max(index - 1, 0) : index + 2]:
                if all(trial["settings"] != best | {name: value} for trial in trials):
                    trials.append({"settings": best | {name: value}, "seconds": measure_seconds(best | {name: value})})
            fastest_trial = min(trials, key=lambda trial: trial["seconds"])
            if fastest_trial["seconds"] > _MAX_TIME_RATIO * best_seconds:
                break
            best, best_seconds = fastest_trial["settings"], fastest_trial["seconds"]
    return {"best": best, "trials": trials}
