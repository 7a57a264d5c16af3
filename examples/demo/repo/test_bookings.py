from bookings import busy_spans


def test_separate_bookings_are_sorted():
    assert busy_spans([(14, 15), (9, 10)]) == [(9, 10), (14, 15)]


def test_overlapping_bookings_merge():
    assert busy_spans([(9, 11), (10, 12)]) == [(9, 12)]


def test_a_booking_inside_another_changes_nothing():
    assert busy_spans([(9, 17), (10, 11)]) == [(9, 17)]
