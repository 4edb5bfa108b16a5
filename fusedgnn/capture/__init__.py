"""Run other people's code on lazy tensors, and record it on the tape. `docs/architecture.md` has the rules."""
