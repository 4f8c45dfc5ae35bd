STAND_INS = {
    "window",
    "chunked",
    "recurrent",
    "recurrent with checkpoints",
    "recurrent with a draft",
    "indexer with a draft",
    "scales",
    "compressed",
    "stages",
}
