# smg in front of a resource with `gate.routing: None`.
# docs/scaling.md#behind-another-router says what any such router must do.
#
# Give neither smg nor a worker an API key, or every client becomes one tenant.
# smg drops X-Api-Key and X-Kvseal-Session, so clients must send bearer keys.

# The default policy follows the text, which tells one tenant what another has sent.
# Without --control-plane-api-keys, any client could add a worker and be sent others' requests.
smg launch --policy random --history-backend none --disable-retries --disable-circuit-breaker \
  --control-plane-api-keys "owner:Owner:admin:$ADMIN_KEY"

# Then, from another shell, register each pod like this, since --worker-urls adds none.
curl "$SMG/workers" -H "Authorization: Bearer $ADMIN_KEY" \
  --json '{"url": "http://10.0.0.7:8000", "runtime_type": "vllm", "models": [{"id": "chat"}]}'
