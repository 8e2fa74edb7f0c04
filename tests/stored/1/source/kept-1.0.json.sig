{
 "schema_version": 1,
 "ed25519": [
  "q3ikCr2XZoXMasXfZeiKbkhHC10/DzWgqU0KGyfsqUNwqwTo3Li5ZosyszoZ3j1cwVDFKbN8/NPYRVJk8P0FDA=="
 ]
}
