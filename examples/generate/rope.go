package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// ropeSettings are those of config.json that say how positions turn the queries and keys.
type ropeSettings struct {
	Rope      ropeConfig `json:"rope_parameters"`
	OlderRope ropeConfig `json:"rope_scaling"`
	Theta     float64    `json:"rope_theta"`
	Original  float64    `json:"original_max_position_embeddings"`
}

type ropeConfig struct {
	Type      string  `json:"rope_type,omitempty"`
	OlderType string  `json:"type,omitempty"`
	Theta     float64 `json:"rope_theta,omitempty"`
	Factor    float64 `json:"factor,omitempty"`
	Low       float64 `json:"low_freq_factor,omitempty"`
	High      float64 `json:"high_freq_factor,omitempty"`
	Original  float64 `json:"original_max_position_embeddings,omitempty"`
}

func (r *ropeConfig) UnmarshalJSON(text []byte) error {
	return decodeSettings(text, r, "partial_rotary_factor=1")
}

// chooseRope completes s.Rope from the other places where its settings can be, in the order of
// transformers. There rope_scaling replaces all of rope_parameters, even its rope_theta.
func (s *ropeSettings) chooseRope(positions int) error {
	r := cmp.Or(s.OlderRope, s.Rope)
	r.Type, r.Theta = cmp.Or(r.Type, r.OlderType, "default"), cmp.Or(r.Theta, s.Theta)
	r.Original = cmp.Or(s.Original, r.Original, float64(positions))
	s.Rope = r
	switch {
	case r.Theta <= 0:
		return fmt.Errorf("rope_theta is %v, and must be positive", r.Theta)
	case r.Type == "default" || r.Type == "dynamic": // these differ only past the positions that admits allows
	case r.Type != "linear" && r.Type != "llama3":
		return fmt.Errorf("its rope type %q is unknown: see rope_type in rope_scaling or rope_parameters", r.Type)
	case r.Factor <= 0:
		return fmt.Errorf("rope_type %q needs a positive factor", r.Type)
	case r.Type == "llama3" && (r.Low <= 0 || r.High <= r.Low):
		return errors.New(`rope_type "llama3" needs a positive low_freq_factor, and a greater high_freq_factor`)
	}
	return nil
}

// rotations returns, for each position, the cosine and then the sine by which each pair of a
// head turns.
func (r ropeConfig) rotations(positions, headSize int) []float32 {
	table, pairs := make([]float32, positions*headSize), headSize/2
	for pair := range pairs {
		rate := math.Pow(r.Theta, -float64(pair)/float64(pairs))
		switch r.Type {
		case "linear":
			rate /= r.Factor
		case "llama3": // slow pairs are slowed further, fast ones stay, and those between get a blend
			kept := min(max((r.Original*rate/(2*math.Pi)-r.Low)/(r.High-r.Low), 0), 1)
			rate *= kept + (1-kept)/r.Factor
		}
		for at := range positions {
			sin, cos := math.Sincos(float64(at) * rate)
			table[at*headSize+pair], table[at*headSize+pairs+pair] = float32(cos), float32(sin)
		}
	}
	return table
}
