// Package private is how box reaches into region through no exported name.
package private

// ShapeDims is set when region is initialised. It is a func(region.Shape) (int64,
// []region.Dim), which this package cannot spell.
var ShapeDims any
