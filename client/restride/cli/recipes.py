"""`restride recipes`."""

from typing import Annotated

import typer

from restride.cli.options import Json
from restride.cli.output import Row, print_json, print_table
from restride.errors import InputError, sanitize
from restride.reasons import Reason


def command(
    name: Annotated[
        str, typer.Argument(help="The recipe to print. With none, all are listed.", show_default=False)
    ] = "",
    json: Json = False,
) -> None:
    """List the recipes that come with Restride, or print one.

    Use one as a starting point for your own.

    \b
    Examples:
      restride recipes
      restride recipes llama-fused > recipe.toml
    """
    from restride.recipes.parse import did_you_mean, shipped_recipes

    texts = {title: path.read_text("utf-8") for title, path in shipped_recipes().items()}
    if name and name not in texts:
        message = (
            f"no shipped recipe is named {sanitize(name)}.{did_you_mean(name, texts)} They are {', '.join(texts)}."
        )
        raise InputError(Reason.FILE_NOT_FOUND, message, "NOT_FOUND")
    purposes = {title: text.partition("\n")[0].removeprefix("# ") for title, text in texts.items()}
    if json:
        print_json([{"name": own, "purpose": purposes[own], "text": texts[own]} for own in ([name] if name else texts)])
    elif name:
        print(texts[name].rstrip("\n"))
    else:
        print_table(["recipe", "converts"], map(Row, purposes.items()))
