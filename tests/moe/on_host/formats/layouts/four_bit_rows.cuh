// units.cpp runs no other layout than units.
#pragma once

template <class Codes> class FourBitRows;
