"""Brings the place in a user's loader that release 0.2.0 stored up to date."""

from typing import Any


def from_next_window(place: dict[str, Any], position: int) -> None:
    """It read one step ahead, and noted the checksum of all values of that step, and the loader's state before it."""
    if "ahead" in place:
        state = place.pop("own")
        place["first"] = {"values": None, "crc": place["first"]}
        place.update(number=position, latest={"values": None, "crc": place.pop("ahead")})
        # After an epoch's last step there was none to read, and the state is the one after the pass.
        place.update(state_before=state if position else None, state_now=None if position else state)
