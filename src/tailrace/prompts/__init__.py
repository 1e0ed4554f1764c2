"""Data sets as found, read as prompts and tokenized as they are used.

Nothing that a row holds for the model is lost without an error or a warning, and nothing is templated twice. Users'
text is never evaluated, and stays text in a template. An error names the file, the row and the cause.

Read the files in this order:

    reader      `read_prompts` and `Prompts`, which join the three steps below
  1. From a source to rows
    paths       the files of a folder or a glob
    tables      rows by number, from text files and Python objects; `parquet` is the third kind
    layouts     the rows of JSON, CSV and plain text, on the lines that `text` decodes
    spool       the temporary file that makes any row one read away
  2. From a row to its prompt
    rows        applies the user's transform
    columns     takes the prompt from the user's column or format (`formatting`), or else from `guessing`
    guessing    the table of data sets' layouts; `choices` lays out multiple-choice questions
    messages    chats and tools in one form, on the helpers in `cells`
  3. From a prompt to tokens
    tokenizing  adds the system message and prefill, and cuts
    template    runs the chat template, and checks what it drops
"""

from tailrace.prompts.reader import Prompts, read_prompts

__all__ = ["Prompts", "read_prompts"]
