"""The most that covey takes of each kind of input. Past one, it refuses before it has read or expanded the rest."""

ROW_SIZE = 2**29  # in characters of a text file, or bytes of Parquet. A row may hold a video, or a program's tests
MESSAGE_CHARACTERS = 2**24  # in one row's prompt, or response. A tokenizer needs over 100 bytes for each
IMAGE_PIXELS = 178_956_970  # the most that Pillow opens
DOWNLOAD_BYTES = 2**28  # of an image, a video or a sound that a row gives as an address

# Of a recipe, one of verl's config files, a file of tools, or a command's overrides.
CONFIG_SIZE = 2**24  # in bytes as it is stored, and in characters once its aliases and references are expanded
CONFIG_VALUES = 100_000  # once they are expanded
CONFIG_DEPTH = 40

JUDGE_REPLY_BYTES = 2**24
SERVICE_REPLY_BYTES = 2**28  # of a sandbox or a retriever
