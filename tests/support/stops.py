def plain_tokens(tokenizer):
    """The tokens of three or more ASCII characters."""
    texts = {
        token: tokenizer.decode([token], skip_special_tokens=True)
        for token in range(len(tokenizer))
    }
    return [token for token, text in texts.items() if text.isascii() and len(text) >= 3]


def first_stop(tokenizer, tokens, stop):
    """The definition, without any cleverness: the fewest tokens whose text holds the string."""
    counts = range(1, len(tokens) + 1)
    return next(
        (n for n in counts if stop in tokenizer.decode(tokens[:n], skip_special_tokens=True)), None
    )
