"""The integration for SGLang. Each tensor-parallel rank has a whole scheduler and supervisor.

The ranks must decide alike, so none reads a file or a clock to decide: the API process sends them
the policy and the time, in the stream that brings their requests.
"""
