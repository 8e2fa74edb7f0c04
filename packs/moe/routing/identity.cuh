// An expert that gives back its input has no weights and no row. The combine adds it.
#pragma once

constexpr int IDENTITY_ROW = -2;  // marks its slot, which the GEMMs skip like any negative one
