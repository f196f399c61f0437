// Package private is how box reaches into region through no exported name.
package private

// These are set when region is initialised. They are functions of types that this package cannot
// spell, and that package box gives.
var (
	ShapeDims   any
	ShapeOfRows any
	ShapeRows   any
)
