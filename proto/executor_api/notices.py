"""What a step's error says has become of the state. A client that puts an earlier state back replaces it."""

KEPT = "Variables and files are kept."
# The server cannot know what a client will send again, so the client says that.
GONE = (
    "The sandbox was replaced, and the new one has only the packages and what is sent to it again. "
    "Other variables, imports and files are gone: make again the ones that you need."
)
SEND_AGAIN = "Its tools, variables and files are gone: send them again."
