"""The commit pipeline, effects, timers and the three front ends."""
