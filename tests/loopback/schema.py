"""Values that satisfy a JSON schema, for tool arguments and structured output."""

_SCALARS = {"string": "example", "integer": 1, "number": 1.5, "boolean": True, "null": None}


def example(schema, root=None):
    root = root or schema
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return example(target, root)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return example(options[0], root)

    kind = schema.get("type", "object" if "properties" in schema else "string")
    # Gemini writes types in capitals.
    kind = (kind[0] if isinstance(kind, list) else kind).lower()
    if kind == "object":
        return {name: example(part, root) for name, part in schema.get("properties", {}).items()}
    if kind == "array":
        return [example(schema.get("items", {}), root)]
    return _SCALARS[kind]
