"""The special tokens of the harmony format."""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
RETURN = "<|return|>"
CALL = "<|call|>"

# A vocabulary with all of these uses the format. A small one may lack `CONSTRAIN`.
REQUIRED_SPECIAL_TOKENS = (START, CHANNEL, MESSAGE, END, RETURN, CALL)
SPECIAL_TOKEN_PATTERN = r"<\|\w+\|>"
FUNCTION_PREFIX = "functions."  # precedes a tool's name in a header
