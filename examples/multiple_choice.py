"""Answers questions by scoring each choice after the question.

python examples/multiple_choice.py [MODEL]
"""

import sys

from headrace.engine import LLM

QUESTIONS = {
    "The capital of France is": [" Berlin", " Paris", " Madrid"],
    "Bees make": [" honey", " milk", " bread"],
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> list[str]:
    answers = []
    with LLM(model, max_model_len=256) as llm:
        for (question, choices), scores in zip(QUESTIONS.items(), llm.score_batch(QUESTIONS.items()), strict=True):
            logprob, answer = max(zip((score.logprob for score in scores), choices, strict=True))
            print(f"{question}{answer} (logprob {logprob:.2f})")
            answers.append(answer)
    return answers


if __name__ == "__main__":
    main(*sys.argv[1:])
