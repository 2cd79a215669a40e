"""Between text and token ids: chat templates, tokenising, detokenising, reasoning markers and grammars."""
