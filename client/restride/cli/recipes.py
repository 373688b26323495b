"""`restride recipes`."""

from typing import Annotated

import typer

from restride.cli.options import Json
from restride.cli.output import print_json, print_table, print_text
from restride.errors import InputError, sanitize
from restride.reasons import Reason


def command(
    name: Annotated[
        str, typer.Argument(help="The recipe to print. With none, all are listed.", show_default=False)
    ] = "",
    json: Json = False,
) -> None:
    """List the recipes that come with Restride, or print one. Use it as a starting point for your own."""
    from restride.recipes.parse import did_you_mean, shipped_recipes

    texts = {each: path.read_text("utf-8") for each, path in shipped_recipes().items()}
    if name and name not in texts:
        message = (
            f"no shipped recipe is named {sanitize(name)}.{did_you_mean(name, texts)} They are {', '.join(texts)}."
        )
        raise InputError(Reason.FILE_NOT_FOUND, message, "NOT_FOUND")
    purposes = {each: text.partition("\n")[0].removeprefix("# ") for each, text in texts.items()}
    if json:
        print_json(
            [{"name": each, "purpose": purposes[each], "text": texts[each]} for each in ([name] if name else texts)]
        )
    elif name:
        print_text(texts[name].rstrip("\n"))
    else:
        print_table(["recipe", "converts"], list(purposes.items()))
