"""Chat messages to exact token ids, and back.

What the model sampled is never decoded and encoded again within a chain: the next input is the last input, the
sampled ids, and the glue that the model's own template writes. Where the template would drop or rewrite any of
that, the input is a fresh render. Nothing that a template loses goes unreported.

`messages` and `tools` read what clients send, `template` renders it, and `replies` reads what the model wrote.
`bridge` derives the glue, and `conversation` joins them all for one episode. Inside, text is escaped
(`tailrace._vocabulary`), so that none of it can become a control token.
"""

from tailrace.rollout.chat.conversation import ChatFormat, Conversation
from tailrace.rollout.chat.messages import ChatMessage
from tailrace.rollout.chat.template import TemplateError

__all__ = ["ChatFormat", "ChatMessage", "Conversation", "TemplateError"]
