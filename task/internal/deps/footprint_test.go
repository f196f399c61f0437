package deps

import (
	"math/rand/v2"
	"testing"

	"github.com/residency/residency/internal/box/testshape"
)

func TestFootprintsNeverContradictTheirShapes(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for i := range 200_000 {
		a, b, q := testshape.Random(r, 1+i%6), testshape.Random(r, 1+i%6), testshape.Random(r, 6)
		if i%2 == 0 {
			b = a
		}
		f, fb, one := footprintOf(a), footprintOf(b), footprintOf(q)
		f.add(&fb)
		if f.allOverlap(&one) && (!a.Overlaps(q) || !b.Overlaps(q)) ||
			!f.mayOverlap(&one) && (a.Overlaps(q) || b.Overlaps(q)) ||
			!f.mayLieIn(&one) && (q.Covers(a) || q.Covers(b)) {
			t.Fatalf("%v and %v against %v", a, b, q)
		}
	}
}
