"""Describes the API. The routes read their own bodies, so FastAPI has to be told what they are."""

from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from warpdecode.server.body import Fields
from warpdecode.server.conversation import Json


def describe(app: FastAPI, bodies: Mapping[str, list[type[Fields]]]) -> Json:
    """`bodies` lists, for each POST route, the forms that its body may take."""
    references, schemas = models_json_schema(
        [(form, "validation") for forms in bodies.values() for form in forms],
        ref_template="#/components/schemas/{model}",
    )
    document = get_openapi(title="warpdecode", version="1", routes=app.routes)
    for path, forms in bodies.items():
        schema = {"anyOf": [references[form, "validation"] for form in forms]}
        content = {"application/json": {"schema": schema}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document | {"components": {"schemas": schemas["$defs"]}}
