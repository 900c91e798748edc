"""The model card."""

from typing import Any


def model_card(state: dict[str, Any]) -> str:
    return f"# Model\n\nTrained with blocktrain for {state['step']} steps.\n"
