"""The dispatcher: from a request and its tensors to a launch. It knows neither `Format` nor `Quantized`.

A call looks for a plan in `plans`, and runs the first whose guards pass. On a miss it is planned once, on the
symbolic tensors of `tracing`: `tasks` finds the job, `binding` gives it the tensors, `backends` prepares its
kernels, and `launcher` prints all that as one Python function. While torch traces, `ops` stands in.
"""
