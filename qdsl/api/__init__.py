"""The Python interface: from torch tensors to a job and a call, and from those to a backend.

A method of `Format` or `Quantized` states a `Request`. `ops` sends it through the dispatcher while torch is
tracing, and otherwise straight to `eager`, which looks up a `Plan` and launches it. Only on a miss does
`tasks` find the job, `plans` check the tensors and `backends` prepare the launch. A call that was made before
does none of this: the method runs the replay that `replays` kept of it.
"""
