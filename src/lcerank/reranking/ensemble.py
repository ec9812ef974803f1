"""A common scale for the members of an ensemble."""

from lcerank.errors import ModelError
from lcerank.reranking.scorer import Scorer

_QUESTIONS_AND_ANSWERS = {
    "why is the sky blue": "The sky looks blue because air scatters blue light more than red light.",
    "how long should an egg be boiled": "Boil an egg for six minutes for a soft yolk, or ten for a hard one.",
    "what are the symptoms of the flu": "Symptoms of the flu include fever, a cough and aching muscles.",
    "who found the key in the garden": "The youngest daughter found the key under a stone in the garden.",
    "how do I reset my password": "To reset your password, open the settings and follow the link that we send you.",
    "sort a list in reverse order": "Call sort with reverse set to true, and the list is sorted in descending order.",
    "when is the rent due": "The tenant must pay the rent on the first day of each month.",
    "which river flows through Cairo": "Cairo lies on the Nile, the longest river in Africa.",
}


def measure_score_distribution(member: Scorer) -> tuple[float, float]:
    """Return the mean and standard deviation of the scores of `member` on fixed question-answer pairs.

    Fixed pairs, unlike the candidates of a call, keep each score independent of the other documents.
    """
    scores = member.score_pairs(
        [(question, answer) for question in _QUESTIONS_AND_ANSWERS for answer in _QUESTIONS_AND_ANSWERS.values()]
    )
    if scores.min() == scores.max():
        raise ModelError(f"{member.name} returns the same score for every pair. Remove it from the ensemble.")
    return float(scores.mean()), float(scores.std())
