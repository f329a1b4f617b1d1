"""Replay buffers that keep their frames on the CPU and give samples on the device."""
