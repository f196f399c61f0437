package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A stage is a normalizer, a pre-tokenizer, a post-processor or a decoder of tokenizer.json.
type stage struct {
	Type                                             string
	Normalizers, Pretokenizers, Processors, Decoders []*stage

	Prepend, Content, Replacement, Behavior string
	Pattern                                 struct{ String, Regex string }
	Scheme                                  string `json:"prepend_scheme"`
	PrefixSpace                             *bool  `json:"add_prefix_space"`
	UseRegex                                *bool  `json:"use_regex"`
	Split                                   *bool
	Individual                              bool `json:"individual_digits"`
	Invert                                  bool
	Stop                                    int

	Single  []struct{ SpecialToken *struct{ ID string } }
	Special map[string]struct{ IDs []int } `json:"special_tokens"`
}

func (s *stage) UnmarshalJSON(text []byte) error {
	// These are about offsets, pairs of texts, the start of a decoded text, and a copy of replacement.
	return decodeSettings(text, s, "trim_offsets pair start str_rep")
}

// has reports whether s, which may be nil, has a step of the given type.
func (s *stage) has(typ string) bool {
	return s != nil && (s.Type == typ || slices.ContainsFunc(slices.Concat(s.Pretokenizers, s.Decoders), func(s *stage) bool { return s.has(typ) }))
}

// A pipeline changes text, or cuts it into the words within which pieces merge.
type pipeline struct{ steps []step }

// A step changes or cuts a word. first says that the word starts the text.
type step func(word string, first bool) []string

func (p *pipeline) words(text string, first bool) []string {
	words := []string{text}
	for _, s := range p.steps {
		var next []string
		for i, w := range words {
			next = append(next, s(w, first && i == 0)...)
		}
		words = next
	}
	return words
}

func unlessFalse(b *bool) bool { return b == nil || *b }

// add appends the steps of s, which may be nil.
func (p *pipeline) add(s *stage) error {
	change := func(f func(string) string) {
		p.steps = append(p.steps, func(w string, _ bool) []string { return []string{f(w)} })
	}
	switch {
	case s == nil:
	case s.Type == "Sequence":
		for _, inner := range append(s.Normalizers, s.Pretokenizers...) {
			if err := p.add(inner); err != nil {
				return err
			}
		}
	case s.Type == "Prepend":
		change(func(w string) string { return s.Prepend + w })
	case s.Type == "Replace" && s.Pattern.Regex == "":
		change(func(w string) string { return strings.ReplaceAll(w, s.Pattern.String, s.Content) })
	case s.Type == "Metaspace" && !unlessFalse(s.Split):
		p.steps = append(p.steps, s.markSpaces)
	case s.Type == "Digits" && s.Individual:
		return p.cutAt(`\p{N}`)
	case s.Type == "Digits":
		return p.cutAt(`\p{N}+`)
	case s.Type == "Split" && s.Behavior == "Isolated" && !s.Invert:
		return p.cutAt(s.Pattern.Regex + regexp.QuoteMeta(s.Pattern.String))
	case s.Type == "ByteLevel":
		if unlessFalse(s.PrefixSpace) {
			change(func(w string) string { return " " + strings.TrimPrefix(w, " ") })
		}
		defer change(toByteRunes) // after the cut
		if unlessFalse(s.UseRegex) {
			return p.cutAt(`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`)
		}
	default:
		return fmt.Errorf("its step %q is unknown, or has unknown options", s.Type)
	}
	return nil
}

func (s *stage) markSpaces(w string, first bool) []string {
	w = strings.ReplaceAll(w, " ", s.Replacement)
	always := s.Scheme == "always" || s.Scheme == "" && unlessFalse(s.PrefixSpace) // older files have no scheme
	if !strings.HasPrefix(w, s.Replacement) && (always || s.Scheme == "first" && first) {
		w = s.Replacement + w
	}
	return []string{w}
}

// cutAt adds a step that makes a word of each match of pattern.
func (p *pipeline) cutAt(pattern string) error {
	c, err := newCutter(pattern)
	p.steps = append(p.steps, c.cut)
	return err
}

// A frame is the tokens that the post-processor puts around a text.
type frame struct{ prefix, suffix []int }

// add takes in the post-processor s, which may be nil.
func (f *frame) add(s *stage) error {
	switch {
	case s == nil || s.Type == "ByteLevel":
	case s.Type == "Sequence":
		for _, inner := range s.Processors {
			if err := f.add(inner); err != nil {
				return err
			}
		}
	case s.Type == "TemplateProcessing" && f.prefix == nil && f.suffix == nil:
		side, texts := &f.prefix, 0
		for _, item := range s.Single {
			if item.SpecialToken == nil {
				side, texts = &f.suffix, texts+1
			} else {
				*side = append(*side, s.Special[item.SpecialToken.ID].IDs...)
			}
		}
		if texts != 1 {
			return fmt.Errorf("its post_processor has the text %d times", texts)
		}
	default:
		return fmt.Errorf("its post_processor %q is unknown, or comes twice", s.Type)
	}
	return nil
}

// byteRunes has a visible character for each byte: its own if that is one, and else the next from 256.
var byteRunes = func() (runes [256]rune) {
	next := rune(256)
	for b := range runes {
		if runes[b] = rune(b); b <= ' ' || 0x7f <= b && b <= 0xa0 || b == 0xad {
			runes[b], next = next, next+1
		}
	}
	return runes
}()

func toByteRunes(w string) string {
	runes := make([]rune, len(w))
	for i := range runes {
		runes[i] = byteRunes[w[i]]
	}
	return string(runes)
}
