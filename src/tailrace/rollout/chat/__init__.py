"""Chat messages to exact token ids, and back.

What the model sampled is never decoded and encoded again within a chain: the next input is the last input, the
sampled ids, and the glue that the model's own template writes. Where the template would drop or rewrite any of
that, the input is a fresh render. Nothing that a template loses goes unreported.

`conversation` remembers an episode's turns, `bridge` derives the glue, `template` renders, `messages` and `tools` read
what clients send, and `replies` what the model wrote. `tailrace._vocabulary` keeps text from becoming control tokens.
"""

from tailrace.rollout.chat.conversation import ChatFormat, Context, Conversation
from tailrace.rollout.chat.template import TemplateError

__all__ = ["ChatFormat", "Context", "Conversation", "TemplateError"]
