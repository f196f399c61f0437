package sequence

import (
	"slices"
	"testing"
)

func TestPredictions(t *testing.T) {
	loop := []int{0, 2, 1, 3}
	for name, c := range map[string]struct{ used, want []int }{
		"the list, as far as it was followed": {[]int{0, 1}, []int{2, 3}},
		"not a list that was left":            {[]int{0, 2}, nil},
		"a loop, across its end":              {slices.Repeat(loop, 2), []int{0, 2, 1}},
		"a repeated use is one":               {[]int{0, 2, 2, 1, 3, 0, 2, 2}, []int{1, 3, 0}},
		"forward, and then backward":          {[]int{0, 1, 2, 3, 2, 1, 0, 1, 2, 3, 2}, []int{1, 0, 1}},
		"a tied weight":                       {[]int{0, 1, 0, 2, 3, 0, 1, 0}, []int{2, 3, 0}},
		"not past a choice":                   {[]int{0, 1, 2, 5, 0, 1, 3, 5, 0}, []int{1}},
		"a change that has lasted":            {append([]int{0, 2, 4, 3}, slices.Repeat(loop, repeatsToTrust+1)...), []int{0, 2, 1}},
	} {
		o := newOrder([]int{0, 1, 2, 3, 4, 5})
		for _, used := range c.used {
			o.observe(used)
			for i, known := o.next(); known && len(o.expected) < 3; i, known = o.next() {
				o.expect(prediction{weight: i})
			}
		}
		if !slices.EqualFunc(o.expected, c.want, func(p prediction, i int) bool { return p.weight == i }) {
			t.Errorf("%s: expects %v, want %v", name, o.expected, c.want)
		}
	}
}
