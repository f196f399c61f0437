package main

import (
	"math"
	"strings"
	"testing"

	"github.com/residency/residency/examples/support/backend/backendtest"
)

// plainOutput is what a sequence gives with a slice for each token, and no blocks.
func plainOutput(sequence, turns int) []float32 {
	var tokens [][]float32
	x := make([]float32, size)
	for word := range promptTokens + turns*turnTokens {
		if word >= promptTokens {
			word += sequence
		}
		tokens = append(tokens, make([]float32, 2*size))
		store(tokens[len(tokens)-1], x, word)
		y := make([]float32, size)
		attend(y, x, len(tokens), func(i int) []float32 { return tokens[i] })
		x = y
	}
	return x
}

func TestSequencesGiveWhatTheyWouldAlone(t *testing.T) {
	for _, name := range []string{"sim", "opencl", "cuda"} {
		t.Run(name, func(t *testing.T) {
			o, report := options{backend: name, budget: 256 << 10, sequences: 14, turns: 3}, new(strings.Builder)
			outputs, err := run(t.Context(), o, report)
			backendtest.OK(t, name, err)
			if t.Log(report); len(outputs) != o.sequences || strings.Contains(report.String(), " 0B down") {
				t.Fatalf("%d outputs; want one for each sequence, and blocks that were evicted", len(outputs))
			}
			for i, got := range outputs {
				for k, want := range plainOutput(i, o.turns) {
					if !(math.Abs(float64(got[k]-want)) < 1e-3) {
						t.Fatalf("element %d of sequence %d is %v, want %v", k, i, got[k], want)
					}
				}
			}
		})
	}
}
