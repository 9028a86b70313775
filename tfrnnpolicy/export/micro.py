

def adapted(content: bytes) -> bytes:
    return content
