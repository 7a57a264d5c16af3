"""Telling a program's answer from its echo of what was typed."""

from collections import Counter

_LONGEST_PROMPT = 120


def without_echoes(lines: list[str], prompt: str, entered: list[str]) -> list[str]:
    """`lines` were drawn since `entered` was typed at `prompt`. Each has one echo at most."""
    if entered and lines and lines[0] != prompt and (prompt + entered[0]).startswith(lines[0]):
        lines = lines[1:]
    awaited, kept = Counter(filter(None, map(str.strip, entered[1:]))), []
    for line in lines:
        text = line.strip()
        # A later line may have another prompt, which ends at one of the spaces.
        starts = (0, *(at + 1 for at, each in enumerate(text[:_LONGEST_PROMPT]) if each == " "))
        if echo := next((text[at:] for at in starts if awaited[text[at:]]), None):
            awaited[echo] -= 1
        else:
            kept.append(line)
    begun = kept[-1].removeprefix(prompt).strip() if kept and prompt in kept[-1] else ""
    is_half_echoed = prompt and begun and any(each.startswith(begun) for each in +awaited)
    return kept[:-1] if is_half_echoed else kept
