"""Reading keys, tokens and names from a request's headers."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from kvseal.gate import limits
from kvseal.gate.identity import Identity
from kvseal.gate.refusal import Refusal, unauthenticated


async def identify(
    request: web.BaseRequest, verify: Callable[[str], Awaitable[Identity]]
) -> Identity:
    """The one caller that the request's credentials prove. `verify` raises for a bad credential.

    A client may send a key for another service beside ours, so one that proves nothing is ignored.
    """
    proved, refusals = [], []
    for credential in credentials(request):
        try:
            proved.append(await verify(credential))
        except Refusal as refusal:
            refusals.append(refusal)
    if not proved:
        raise refusals[0]
    if len({(one.tenant, one.user, one.agent) for one in proved}) > 1:
        raise unauthenticated("the Authorization and X-Api-Key headers name two callers; send one")
    return proved[0]


def credentials(request: web.BaseRequest) -> list[str]:
    """The keys or tokens in the two headers that OpenAI's and Anthropic's clients use."""
    words = (single_header(request, "Authorization") or "").split()
    bearer = words[1] if len(words) == 2 and words[0].lower() == "bearer" else None
    given = dict.fromkeys((bearer, single_header(request, "X-Api-Key")))
    if usable := [one for one in given if one and one.isascii()]:
        return usable
    if words and not bearer:
        raise unauthenticated("the Authorization header must be 'Bearer KEY'")
    raise unauthenticated("no API key was given; send the header 'Authorization: Bearer KEY'")


def single_header(request: web.BaseRequest, header: str) -> str | None:
    values = request.headers.getall(header, [])
    if len(values) > 1:
        raise unauthenticated(f"the {header} header is repeated; send it once")
    return values[0] if values else None


def name_in(value: object, source: str) -> str | None:
    """A name, if one was given. A blank one is a lookup that failed, and would pool strangers."""
    longest = limits.NAME_CHARACTERS
    if value is None or (isinstance(value, str) and value.strip() and len(value) <= longest):
        return value
    raise unauthenticated(f"{source} must be one name of 1 to {longest} characters")
