"""When a meeting room is busy."""


def busy_spans(bookings):
    """Merge (start, end) bookings that overlap or touch, and give them in order."""
    spans = []
    for start, end in sorted(bookings):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], end)
        else:
            spans.append((start, end))
    return spans
