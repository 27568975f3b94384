"""The events. DeepEP's test helpers, which it also keeps here, are absent."""

from deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
